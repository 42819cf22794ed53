"""The nodes of the `oddconv` domain, a file for each. `record.py` says what such a file holds."""
