"""Demonstrations: tables, Unity's recordings and Minari data sets, held to a group's spaces."""
