"""The demo's command line, data and reports. The loops to copy are one folder up."""
