"""Ingest, measured beside MLflow and Phoenix and on its own."""
