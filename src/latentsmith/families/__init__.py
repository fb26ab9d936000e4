"""How each model reads text, latents and time. Knows nothing of caching, training or export."""
