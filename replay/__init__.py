"""Tasks, tool rules, environments and trials. Handed transcripts; never opens the database."""
