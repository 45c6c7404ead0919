"""Pure functions from records to findings. The findings are data, and `report.wording` puts them into words."""
