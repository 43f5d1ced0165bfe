"""Small ONNX models for tests of the public surface."""

import onnx.parser

ATTENTION = """
<ir_version: 10, opset_import: ["": 20]>
attend (float[batch, 2, length, 8] q, float[batch, 2, length, 8] k, float[batch, 2, length, 8] v)
    => (float[batch, length, 2, 8] mixed, float[batch, 8, 2, length] turned)
    <float three = {3.0}>
{
    [keys] kt = Transpose <perm = [0, 1, 3, 2]> (k)
    [scores] s = MatMul(q, kt)
    [scale] t = Div(s, three)
    [weights] p = Softmax <axis = -1> (t)
    [mix] o = MatMul(p, v)
    [heads] mixed = Transpose <perm = [0, 2, 1, 3]> (o)
    [turn] turned = Transpose <perm = [0, 3, 1, 2]> (v)
}
"""


def attention_model():
    return onnx.parser.parse_model(ATTENTION)
