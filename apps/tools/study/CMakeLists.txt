wg_layer(study PART_OF CLI)
