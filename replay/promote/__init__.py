"""Turns a transcript into a task, and proves that the recorded behaviour fails it.

`build` assembles the task from the conversation (`turns`), its starting state (`seed`) and its
graders (`criteria`). `privacy` replaces personal data, and `write` saves the file.
"""
