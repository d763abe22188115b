"""For the commands that read manifests: `validate`, `render`, `diff` and `import`."""
