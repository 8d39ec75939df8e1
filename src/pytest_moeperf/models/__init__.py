"""The shapes of models, from presets, configs and the hub. Nothing here needs torch."""
