"""`checkpoint_gradients` on two workers, with collectives in both passes."""

import json
import os
import signal
import socket

import pytest
import tensorflow as tf
from absl.testing import absltest

import tf_memsave as ms
from tests import processes, steps
from tests.tiling.chunks_support import forced_chunks


def work(cluster, index):
    """Returns how many chunks and clones its steps have."""
    signal.alarm(400)  # A worker whose partner has died would wait for ever.
    config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
    os.environ.update(TF_CONFIG=json.dumps(config), no_proxy="*")
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        weights = [tf.Variable(0.4 * steps.normal(8, 8, seed=seed)) for seed in range(12)]

    def replica_step(x):
        replica = tf.distribute.get_replica_context()
        with tf.GradientTape() as tape:
            for index, weight in enumerate(weights):
                x = tf.tanh(x @ weight)
                if index % 4 == 1:
                    x -= replica.all_reduce("mean", tf.reduce_mean(x, axis=0))
            loss = tf.reduce_mean(x**2)
        return replica.all_reduce("sum", tape.gradient(loss, weights))

    def run(step):
        return lambda x: strategy.run(step, args=(x,))

    x = steps.normal(256, 8, seed=strategy.cluster_resolver.task_id)
    expected = tf.function(run(replica_step))(x)
    with forced_chunks(size=100) as chunks:
        in_chunks = tf.function(run(ms.checkpoint_gradients(replica_step)))
        steps.assert_close(in_chunks(x), expected, 1e-4)
    counts = [len(chunks)]
    outside, inside = (
        ms.checkpoint_gradients(run(replica_step)),
        run(ms.checkpoint_gradients(replica_step)),
    )
    for step in map(tf.function, (outside, inside)):
        steps.assert_close(step(x), expected)
        counts.append(len(steps.recomputed_ops(step, x)))
    return counts


def free_port():
    with socket.socket() as probe:
        probe.bind(("localhost", 0))
        return probe.getsockname()[1]


@pytest.mark.slow
class MultiWorkerTest(absltest.TestCase):
    def test_in_chunks_and_outside_and_inside_run(self):
        cluster = {"worker": [f"localhost:{free_port()}" for _ in range(2)]}
        for counts in processes.call_together(work, [(cluster, 0), (cluster, 1)]):
            self.assertGreater(min(counts), 0)


if __name__ == "__main__":
    absltest.main()
