"""What the passes recognise. Each module finds one kind of block, and changes nothing."""
