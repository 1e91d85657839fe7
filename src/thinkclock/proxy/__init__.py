"""An OpenAI-compatible proxy over the governor."""
