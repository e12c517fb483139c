"""What every other package uses: findings, causes, formats, results, errors and secrets."""
