"""Every saved program, by the name of its file."""

from tests.release.exported import between_layers, blocks, contractions

PROGRAMS = contractions.PROGRAMS | blocks.PROGRAMS | between_layers.PROGRAMS
