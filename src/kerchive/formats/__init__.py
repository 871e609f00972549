"""File formats, as bytes only. Nothing here imports an ML framework."""
