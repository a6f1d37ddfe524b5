"""The kinds of translation, which let tools of other forms use the records simulator."""
