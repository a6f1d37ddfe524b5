"""An episode in, a grade out. The same graders score live traces and trials."""
