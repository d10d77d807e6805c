"""`survey`: detects the events in directories of long recordings, and writes tables and a review page."""
