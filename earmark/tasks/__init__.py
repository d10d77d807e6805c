"""Tasks that fit in a single module. The module's name is the track in run.yaml."""
