"""Using a finished model: inference, scoring and exporting. Training imports nothing here."""
