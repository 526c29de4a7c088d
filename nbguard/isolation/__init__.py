"""Lets the live Trainer run and leaves no trace: record, let it run, put back, verify."""
