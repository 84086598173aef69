"""Safe action sets, the predictive filter and backups."""
