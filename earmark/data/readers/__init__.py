"""Label readers. Each recognises its format by that format's signature, and returns segments."""
