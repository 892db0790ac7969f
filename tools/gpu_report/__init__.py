"""`make gpu-report`: builds Forebay offline, tries it on this machine's GPU, and writes a file."""
