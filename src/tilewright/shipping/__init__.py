"""Compiled models away from the compiler: the C export and runs under an emulator."""
