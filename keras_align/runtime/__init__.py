"""Runs exports without Keras. It is copied into export directories, so it uses relative imports only."""
