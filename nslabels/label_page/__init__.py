"""The labelling page: its server, what it shows, and how it saves decisions."""
