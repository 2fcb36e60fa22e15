# `filterloop up` registers these. To use a Prefect server of your own: prefect deploy --all
name: filterloop

# Flows come from the installed package, so there is no code to pull. Prefect 3.7 fails on an empty list.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $PWD }}"

deployments:
  - name: filter-loop
    description: Train, score and filter for a number of rounds. Finished stages are skipped.
    entrypoint: filterloop.flows.loop.filter_loop
    parameters:
      config: demo
      overrides: []
    work_pool: &here
      name: filterloop
      job_variables:
        # Relative config paths, and the default FILTERLOOP_HOME, start where the deployment was made.
        working_dir: "{{ $PWD }}"
  - name: compare
    description: Run a config against control arms at equal compute. Finished stages are skipped.
    entrypoint: filterloop.flows.compare.compare
    parameters:
      config: demo
      overrides: []
    work_pool: *here
  - name: score
    description: Score a config's model on its training samples, without training. Finished stages are skipped.
    entrypoint: filterloop.flows.score.score_samples
    parameters:
      config: demo
      overrides: []
    work_pool: *here
  - name: prepare
    description: Write preference pairs as verl's sft, rm and rl files.
    entrypoint: filterloop.flows.prepare.prepare
    parameters:
      source: Dahoas/full-hh-rlhf
      out: full-hh-rlhf
    work_pool: *here
  - name: align
    description: Run SFT, a reward model and the filter loop against it. Finished stages are skipped.
    entrypoint: filterloop.flows.align.align
    parameters:
      config: demo-align
      overrides: []
    work_pool: *here
  - name: evaluate
    description: Compare arms on data sets and dialogue games. Finished stages are skipped.
    entrypoint: filterloop.flows.evaluate.evaluate
    parameters:
      config: demo-eval
      overrides: []
    work_pool: *here
