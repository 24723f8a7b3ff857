"""Admits requests, fans their spans out to the stages, joins the branches and owns every lease."""
