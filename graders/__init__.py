"""Graders, which turn an episode into a grade. The same graders score live traces and trials.

`catalog` builds them from a project's entries, and `grader` says what one is. The built-in graders
are in `outcome`, `answer`, `trajectory` and `claims`, and the model judges in `judging`.
"""
