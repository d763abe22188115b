# Teaches Argo CD the health of an InferenceService and of an InferenceEndpoint:
#   kubectl patch configmap argocd-cm -n argocd --patch-file deploy/argocd-health.yaml
data:
  resource.customizations.health.serving.tandem.dev_InferenceService: &health |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "the operator has not seen this spec yet"}
    end

    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    -- Only these two count: another may be False or Unknown on a sound service.
    local ready, stalled = conditions.Ready or {}, conditions.Stalled or {}

    if stalled.status == "True" then
      return {status = "Degraded", message = stalled.message}
    elseif obj.spec.paused or ready.reason == "AwaitingPromotion" or ready.reason == "TooLittleTraffic" then
      return {status = "Suspended", message = ready.message}
    elseif ready.status == "True" then
      return {status = "Healthy", message = ready.message}
    end
    return {status = "Progressing", message = ready.message}
  resource.customizations.health.serving.tandem.dev_InferenceEndpoint: *health
