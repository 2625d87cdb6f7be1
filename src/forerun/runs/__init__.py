"""The run folder and the records in it. Whatever is reported about a run is read from here."""
