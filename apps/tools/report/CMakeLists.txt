wg_layer(report PART_OF CLI)
