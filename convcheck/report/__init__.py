"""Results as people and CI servers read them: terminal, JUnit, JSON, Markdown and HTML."""
