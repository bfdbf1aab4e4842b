"""Encrypted storage and exact search. `Recognizer.open_gallery` is the way in."""
