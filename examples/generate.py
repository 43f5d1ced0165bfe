"""Asks SmolLM2-135M a question, and prints the answer as it comes. It needs the extra `chat`.

python examples/generate.py ["What is the capital of France?"]
"""

import sys

import tilewright as tw

model = tw.LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct")
question = " ".join(sys.argv[1:]) or "What is the capital of France?"
for text in model.chat([{"role": "user", "content": question}], max_tokens=200):
    print(text, end="", flush=True)
print()
