"""Compiler workarounds. Each is a `workaround` with a plain equivalent, and can be switched off."""
