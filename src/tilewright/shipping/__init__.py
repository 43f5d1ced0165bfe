"""Compiled models away from the compiler: the cache, the C export and runs under an emulator."""
