"""Tasks: their definition, registry and post-processor, and the scaffolding of `vent init`."""
