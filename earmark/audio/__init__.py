"""Audio discovery, decoding, fingerprints, recorder metadata, segments and windows."""
