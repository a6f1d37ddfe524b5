"""Takes spans in, and turns them into graded transcripts in the background."""
