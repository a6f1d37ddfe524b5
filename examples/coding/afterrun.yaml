agent: agent:answer
intercept: model
