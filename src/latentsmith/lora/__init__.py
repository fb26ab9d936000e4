"""Low-rank adapters and their spellings. Knows no family names: it is handed a key map."""
