# Prometheus alert rules for episode-broker. Name this file under `rule_files` in prometheus.yml.
groups:
  - name: episode-broker
    rules:
      # Cancelled episodes are left out, since a trainer or an admin asked for those.
      - alert: EpisodesMasked
        expr: |
          sum without (kind) (rate(episode_broker_masked_total{kind!="cancelled"}[5m]))
          / (
            sum without (kind) (rate(episode_broker_masked_total{kind!="cancelled"}[5m]))
            + rate(episode_broker_scored_total[5m])
          ) > 0.05
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the episodes of {{ $labels.bundle }} are masked."
          description: "`episode-broker status` gives the latest reason."

      - alert: StrayEpisodesMasked
        expr: sum without (kind) (increase(episode_broker_stray_masked_total[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Rollouts name a bundle or an episode that {{ $labels.instance }} does not have."
          description: "`episode-broker status` gives the latest reason."

      # A bundle that nobody is using needs no worker, and on Ray it may have none.
      - alert: NoWorkers
        expr: |
          sum without (health) (episode_broker_workers{health="ready"}) == 0
          and (
            episode_broker_queued > 0
            or episode_broker_failing == 1
            or sum without (state) (episode_broker_slots) > 0
          )
          unless on (instance) episode_broker_draining == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No worker of {{ $labels.bundle }} is ready."
          description: "`episode-broker status` says why. To add one, run `episode-broker worker`."

      # A long queue that moves is an ordinary training step. Raise both times if an episode can take this long.
      - alert: QueueStalled
        expr: |
          episode_broker_oldest_wait_seconds > 900
          and increase(episode_broker_scored_total[15m]) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Episodes of {{ $labels.bundle }} wait, and none has been scored for 15 minutes."
          description: "`episode-broker status` says what holds the slots."

      - alert: JournalFailed
        expr: episode_broker_journal_failed == 1
        labels: {severity: critical}
        annotations:
          summary: "The journal of {{ $labels.instance }} has stopped, so a restart would mask its open episodes."
          description: "`episode-broker status` gives the cause. Mend it, then drain and restart the broker."
