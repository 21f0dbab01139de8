"""The basics that every other package uses: errors, findings, files, text, hosts and the families' specs."""
