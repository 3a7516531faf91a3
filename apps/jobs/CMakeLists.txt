wg_layer(jobs)
