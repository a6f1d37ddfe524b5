"""Measures Afterrun's ingest, both beside MLflow and Phoenix and on its own."""
