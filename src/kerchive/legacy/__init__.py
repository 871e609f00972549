"""Other tools' files: reading them, translating their configs, and binding their weights."""
