"""Finds personal data in JSON values and text, and replaces it with stand-ins.

`names`, `formats` and `fields` recognise personal values, `search` collects them and finds their
other spellings, and `anonymiser` replaces them. Nothing here knows the format of a task file.
"""
