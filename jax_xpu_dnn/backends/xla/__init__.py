"""The "xla" backend: every call in plain lax, in the form that suits each platform."""
