"""Prompt formats: each turns a Job into a Plan, and what was read into a logit per option."""
