// 100 users of a chat service, for k6. Any failed check fails the run.
import { check } from "k6";
import http from "k6/http";

export const options = {
  scenarios: { chat: { executor: "per-vu-iterations", vus: 100, iterations: 4, maxDuration: "5m" } },
  thresholds: { checks: ["rate==1"], iterations: ["count==400"] },
};

export default function () {
  const stream = __ITER % 2 === 0;
  const messages = [{ role: "user", content: `user ${__VU}, question ${__ITER}` }];
  const answer = http.post(
    `${__ENV.URL}/v1/chat/completions`,
    JSON.stringify({ messages, stream, max_tokens: 8 }),
    { headers: { "Content-Type": "application/json" }, timeout: "5m" },
  );
  check(answer, {
    "is 200": (r) => r.status === 200,
    "is whole": (r) => (stream ? r.body.endsWith("data: [DONE]\n\n") : r.json("usage.completion_tokens") === 8),
  });
}
