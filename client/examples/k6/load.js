// Load-tests normd with k6, and checks the numbers in every reply. docs/load-testing.md has the command.

import { check } from 'k6';
import encoding from 'k6/encoding';
import grpc from 'k6/net/grpc';

export const options = { vus: 8, duration: '10s', thresholds: { checks: ['rate==1'] } };

const ROWS = 16;
const COLUMNS = 64;
const EPSILON = 1e-5;
const client = new grpc.Client();

function normalize(row) {
  const mean = row.reduce((sum, value) => sum + value, 0) / row.length;
  const variance = row.reduce((sum, value) => sum + (value - mean) ** 2, 0) / row.length;
  return Array.from(row, (value) => (value - mean) / Math.sqrt(variance + EPSILON));
}

function isRight(x, reply) {
  if (reply.status !== grpc.StatusOK) return false;
  const y = new Float32Array(encoding.b64decode(reply.message.y.data));
  if (y.length !== x.length) return false;
  for (let start = 0; start < x.length; start += COLUMNS) {
    const expected = normalize(x.subarray(start, start + COLUMNS));
    if (!expected.every((value, i) => Math.abs(value - y[start + i]) < 1e-4)) return false;
  }
  return true;
}

export default function () {
  if (__ITER === 0) {
    client.connect(__ENV.NORMD_SERVER || '127.0.0.1:50051', { plaintext: true, reflect: true });
  }
  // Every call has its own values, so that a reply to the wrong call shows.
  const x = Float32Array.from({ length: ROWS * COLUMNS }, () => Math.random());
  const reply = client.invoke('normd.v1.NormService/Forward', {
    norm: { kind: 'NORM_KIND_LAYER', epsilon: EPSILON },
    x: { dtype: 'DATA_TYPE_FLOAT32', shape: [ROWS, COLUMNS], data: encoding.b64encode(x.buffer) },
  });
  check(reply, {
    'the call succeeds': (one) => one.status === grpc.StatusOK,
    'y is right': (one) => isRight(x, one),
  });
}
