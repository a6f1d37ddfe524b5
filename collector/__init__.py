"""OTLP and files in, transcripts out."""
